"""`compare`: runs experiments, and reports them as JSON, CSV, LaTeX and an HTML page. Requires the `train` extra."""
