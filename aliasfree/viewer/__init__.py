"""A web application that shows a generator, or a run as it trains."""

from aliasfree.viewer.api import serve_viewer

__all__ = ["serve_viewer"]
