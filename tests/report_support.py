"""Reading a report's page."""

from html.parser import HTMLParser
from pathlib import Path

HOSTILE = '</pre><script>alert("x")</script><img src=x> {{ 7*7 }} $a^b$'


class Page(HTMLParser):
    def __init__(self, path="run/report.html"):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def after(self, text, count=1):
        return self.texts[self.texts.index(text) + 1 :][:count]
