"""One optimizer step: the batch is cut into chunks, a mode computes the gradient, and the engine applies it."""
