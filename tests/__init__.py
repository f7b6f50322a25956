"""A regular package, or one of this name that a dependency installs would hide it from the scripts."""
