"""One module per subcommand, with `add_arguments` and `run`. gs_addons.cli imports only the requested one."""
