"""Lengths to rows, and rows to tensors."""
