"""A job as a cluster needs it: the settings, and the objects that they give. No I/O with one."""
