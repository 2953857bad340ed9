"""A module for each operation, with its operands and its contenders."""
