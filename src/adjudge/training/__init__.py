"""`adjudge train`: from labelled rows to heads on a frozen model's features, and the folder that holds them."""
