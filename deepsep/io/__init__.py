"""File input and output.

- Maps: `maps` opens any map; `bands`, `component_maps` and `y_maps` interpret it; `results` writes
  the output maps. The FITS details are in `fits`.
- Tables: `catalog`, `sky_manifest`, `response_curves` and `reference_spectra`. The parsing of text
  tables is in `text`.
- TOML files: `instruments`, `training_config`, `pysm` and `data_manifest`.
- Stored state: `versions` (JSON) and `npz` (arrays).
- File system and network: `files`, `atomic_writes`, `output_paths` and `download`.

Functions named ``open_*`` read only headers, so that a command can reject invalid input before it
loads any pixels. Invalid input raises `InputError`, with a message that names the file.
"""
