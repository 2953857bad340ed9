"""The Mixture-of-Experts layer, around two grouped GEMMs."""
