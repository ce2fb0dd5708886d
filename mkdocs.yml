site_name: tapeflow
site_dir: build/site
theme: readthedocs
strict: true
hooks: [docs/reference.py]
exclude_docs: |
  *.py
  __pycache__/
