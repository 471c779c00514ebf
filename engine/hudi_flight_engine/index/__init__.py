"""The index as writes use it: which file group holds each key, and with which ordering values.

It is all in `lookup`, from `tag_location` on. The structure that it searches is `read.key_index`,
which lies below scans because they use it too.
"""
