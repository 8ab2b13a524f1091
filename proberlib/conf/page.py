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
