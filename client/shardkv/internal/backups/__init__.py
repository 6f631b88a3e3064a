"""Copying tables into a folder or an S3 bucket, and loading them from there.

`saving` scans a snapshot into files, and `loading` makes tables from them. `files` is the format
and its rules, and asks of a `Store` only what a folder and every S3 server have in common: to list,
read, delete, and write a small file whole. So a backup is the same in both, and can be copied from
one to the other.

A partition is cut into files of a few megabytes. That bounds memory with no staging on disk, and
needs no multipart upload, whose parts a killed process would leave behind unseen.
"""
