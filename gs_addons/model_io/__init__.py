"""Readers and writers of model files: PLY, compressed PLY, SPZ and SOG."""
