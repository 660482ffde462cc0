"""Every private torch call and every difference between torch versions."""
