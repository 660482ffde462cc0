"""How ranks and launchers talk: environment variables, socket messages, and the store's keys."""
