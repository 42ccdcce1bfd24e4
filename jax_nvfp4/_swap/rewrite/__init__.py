"""Finds the products in a traced function, and evaluates it again with packed weights."""
