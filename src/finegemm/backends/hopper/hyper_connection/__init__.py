"""The hyper-connection product, with its rows' sums of squares."""
