"""`gs-addons prune`: reduces the Gaussian count of a trained model."""
