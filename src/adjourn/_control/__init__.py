"""What ranks and launchers both speak: socket messages, the store client and its keys."""
