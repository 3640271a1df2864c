"""The Llama 3 decoder and its attention back ends."""
