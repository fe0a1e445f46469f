"""One profile per trainer, containing none of the trainer's code. gs_addons/hosts/table.py lists them."""
