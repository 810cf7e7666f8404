"""Where samples come from: WebDataset shards, tables and folders, local or remote."""
