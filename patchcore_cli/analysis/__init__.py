"""Questions asked of many scored images."""
