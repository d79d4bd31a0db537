"""Files of token ids, read in place.

Begin with `source`, which is the stage. `token_files` describes its files, `layouts` knows each
format's files and headers, and `elements` cuts an open file into windows or documents.
"""
