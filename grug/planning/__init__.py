"""What each worker would run with, and how two configs differ. Pure functions of a resolved config."""
