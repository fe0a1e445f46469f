"""The import path of the rasterizer in examples/own_trainer.py of earlier releases."""
