"""Loading and saving transformers' models. Only this package's `api` may be imported without transformers."""
