"""Letting a framework's own launcher, such as torchrun or Ray, start a recipe's ranks."""
