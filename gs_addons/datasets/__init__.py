"""Scene loading: cameras, images and initial points."""
