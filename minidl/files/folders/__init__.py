"""Folders of images, scans and sound: into HDF5, and a net's masks back out."""

from minidl.files.folders.listing import is_folder
from minidl.files.folders.masks import write_masks
from minidl.files.folders.packing import is_packed_folder, pack_folder, pack_for

__all__ = ["is_folder", "is_packed_folder", "pack_folder", "pack_for", "write_masks"]
