"""Plans and applies the changes of `adjourn check --fix` and `--diff`."""
