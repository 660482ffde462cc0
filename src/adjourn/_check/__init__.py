"""The static checker. It reads source as text, and imports neither that source nor torch."""
