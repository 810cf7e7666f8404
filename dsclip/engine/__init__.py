"""Everything that touches DeepSpeed: its JSON config, its engine and its workarounds. No other package imports it."""
