"""Turns paths into batches. The modules at this level are shared by find/, read/, load/ and tools/."""
