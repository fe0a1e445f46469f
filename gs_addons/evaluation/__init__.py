"""Evaluation on held-out views: PSNR, SSIM, LPIPS and preview image grids."""
