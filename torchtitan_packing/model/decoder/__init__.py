"""Our Llama, with its weights in and out."""
