"""The package's version. It is a constant because a Ray job's working directory has no package metadata."""

VERSION = "0.5.0"
