"""The `splatfacto-addons` method, which nerfstudio discovers through its plugin entry point."""
