"""Sphinx's settings. The source folder is the repository's root, so that links to notebooks work there and here."""

project = "gpytorch_affine"
author = copyright = "The gpytorch_affine contributors"

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
root_doc = "docs/index"

myst_heading_anchors = 3
nb_execution_mode = "off"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
smartquotes = False

html_theme = "furo"
html_title = project
