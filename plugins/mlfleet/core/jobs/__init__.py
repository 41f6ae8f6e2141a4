"""The rules that every kind of remote job keeps."""
