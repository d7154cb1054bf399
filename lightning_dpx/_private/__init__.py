"""Every underscore name of torch, torchmetrics and Lightning that this package uses."""
