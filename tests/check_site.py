"""Fail if the rendered site has a fault that a reader would meet.

These are a dead link, a figure without alt text, anything loaded from elsewhere, and, where
`chromium` is on PATH, an equation that a phone cuts off, a search for several words that misses its
page, and a sidebar that a keyboard cannot open.
"""

import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 375, "height": 800}
CUT_OFF = """async () => {
    await document.fonts.load('1em "STIX Two Math"');
    return [...document.querySelectorAll('math[display="block"]')]
        .filter(equation => equation.scrollWidth > equation.clientWidth + 2)
        .map(equation => equation.querySelector("annotation").textContent);
}"""

SEARCHES = {
    "slurm gpu": "howto/sweep.html",
    "audit pytorch": "howto/audit.html",
    "side_channel fail": "checks/side_channel.html",
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.text = set(), [], path.read_text(encoding="utf-8")
        self.undescribed = 0
        self.feed(self.text)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.ids.add(attrs.get("id"))
        if tag == "img" and not attrs.get("alt"):
            self.undescribed += 1
        self.links += [(tag, attrs[name]) for name in ("href", "src") if attrs.get(name)]


def cut_off_equations(paths):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport=PHONE)
        for path in paths:
            tab.goto(path.as_uri())
            for equation in tab.evaluate(CUT_OFF):
                yield f"{path.name}: too wide for a phone: {equation}"


def failed_searches(site):
    "Search needs a server, so the browser's requests are answered from the folder."
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.route(
            "**/*", lambda route: route.fulfill(path=site / urlsplit(route.request.url).path[1:])
        )
        tab.goto("http://site.test/index.html")
        section = tab.locator("#quarto-sidebar").get_by_role("button", name="The paper")
        section.press("Enter")
        expect(section).to_have_attribute("aria-expanded", "true")
        tab.locator("#quarto-search button").click()
        for query, page in SEARCHES.items():
            tab.locator(".aa-Input").fill(query)
            try:
                expect(tab.locator(f'.aa-Panel a[href*="{page}"]').first).to_be_attached(
                    timeout=60_000
                )
            except AssertionError:
                yield f"a search for {query!r} does not find {page}"


def problems(site):
    pages = {path: Page(path) for path in site.resolve().rglob("*.html")}
    if not pages:
        yield f"{site} has no pages"
    if shutil.which("chromium"):
        with_equations = [path for path, page in pages.items() if 'display="block"' in page.text]
        yield from cut_off_equations(with_equations)
        if (site / "search.json").exists():
            yield from failed_searches(site)
    for path, page in pages.items():
        if residue := re.search(r"\w+Warning:|it/s\]|site-packages", page.text):
            yield f"{path.name}: holds {residue[0]}"
        if page.undescribed:
            yield f"{path.name}: {page.undescribed} of its figures lack alt text (#| fig-alt)"
        for tag, link in page.links:
            url = urlsplit(link)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.scheme:
                if tag != "a" and url.scheme != "data":
                    yield f"{path.name}: loads {link}"
            elif not target.exists() or (
                url.fragment and unquote(url.fragment) not in pages[target].ids
            ):
                yield f"{path.name}: dead link {link}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
