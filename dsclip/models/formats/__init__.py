"""Models in the formats that other libraries load."""
