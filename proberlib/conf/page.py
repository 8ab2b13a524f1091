"""The page that a location with no content handler serves, and that a hunt's fake upstream answers with."""

_HEAD = """\
<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <title>proberlib</title>
  <link rel="stylesheet" href="/style.css">
  <style> body { margin: 0 } </style>
  <script> var old = "a < b"; // A comment.
  </script>
</head>
<body>
  <!-- A comment. -->
  <form action="/send" method="post"><textarea name="text">  Some   text  </textarea></form>
  <pre>  Two  blanks  </pre>
"""
_PARAGRAPH = '  <p>A page to filter, with a <a href="http://example.test/a?b=c">link</a> &amp; caf\u00e9.</p>\n'

# Long enough for a compressor to take an interest, and with the things that filters look for.
HTML_PAGE = (_HEAD + _PARAGRAPH * 24 + '  <img src="/a.png" alt="">\n</body>\n</html>\n').encode()

# One black pixel. A filter for images knows one by its first bytes, whatever its name.
_IMAGE = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def page_for(suffix: str) -> bytes:
    """What a file of ours holds, if its name ends like that."""
    if suffix.lower() in (".gif", ".jpeg", ".jpg", ".png", ".webp"):
        return _IMAGE
    return HTML_PAGE
