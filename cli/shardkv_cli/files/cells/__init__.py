"""The text of single cells, and the values that it stands for."""
