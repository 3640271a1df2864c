"""The three attention back ends, for every model."""
