"""What the trainer needs of a model, and the models that it ships with."""
