"""A person at a browser without JavaScript."""

from html.parser import HTMLParser
from urllib.parse import parse_qsl, urlsplit

PASSWORD = "correct horse battery staple"


class Page(HTMLParser):
    """A response, parsed. `forms` lists each form's action with the fields that a browser would send."""

    _select_name = None
    _textarea_name = None

    def __init__(self, response):
        super().__init__()
        self.response = response
        self.status = response.status_code
        self.location = response.headers.get("location")
        self.forms = []
        self.tags = []
        self._text_parts = []
        self.checkboxes = {}
        self.feed(response.text)
        self.text = " ".join("".join(self._text_parts).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "form":
            self.forms.append((attributes.get("action", ""), {}))
        elif tag == "textarea":
            self._textarea_name = attributes["name"]
        elif tag == "select":
            self._select_name = attributes["name"]
        elif tag == "option":
            # A browser sends the selected option, or else the first.
            if "selected" in attributes or self._select_name not in self._current_fields:
                self._current_fields[self._select_name] = [attributes["value"]]
        elif tag == "input" and self.forms and "name" in attributes:
            self._add_input(attributes)

    @property
    def _current_fields(self):
        _, fields = self.forms[-1]
        return fields

    def _add_input(self, attributes):
        if attributes.get("type") == "checkbox":
            self.checkboxes[attributes.get("value")] = "checked" in attributes
        if attributes.get("type") not in ("checkbox", "radio") or "checked" in attributes:
            self._current_fields.setdefault(attributes["name"], []).append(attributes.get("value", ""))

    def handle_endtag(self, tag):
        self._textarea_name = None

    def handle_data(self, data):
        if self._textarea_name:
            self._current_fields[self._textarea_name] = [data]
        self._text_parts.append(data)

    def form(self, action):
        """Return the action and fields of the first form whose action ends with `action`."""
        return next((target, fields) for target, fields in self.forms if target.endswith(action))

    def has_form(self, action):
        return any(target.endswith(action) for target, _ in self.forms)

    def attribute(self, element_id, name):
        return next((attributes[name] for _, attributes in self.tags if attributes.get("id") == element_id), None)

    @property
    def returned(self):
        """The parameters that the client gets, by a redirect or by the link on an error page."""
        return dict(parse_qsl(urlsplit(self.location or self.attribute("back", "href")).query))


class Person:
    def __init__(self, http, name, password):
        self.http = http
        self.name = name
        self.password = password

    async def get(self, url, **options):
        return Page(await self.http.get(url, **options))

    async def submit(self, page, action, headers=None, **changes):
        """Post one of the page's forms as a browser would, with `changes` in place of its own fields."""
        target, fields = page.form(action)
        url = page.response.url.join(target)
        origin = {"origin": f"{url.scheme}://{url.netloc.decode()}"}
        return Page(await self.http.post(url, data=fields | changes, headers=origin | (headers or {})))

    async def sign_in(self, page, **changes):
        return await self.submit(page, "/sign-in", **{"username": self.name, "password": self.password} | changes)

    async def open(self, url):
        """Go to a page, signing in on the way if asked to."""
        page = await self.get(url)
        if page.has_form("/sign-in"):
            signed_in = await self.sign_in(page)
            assert signed_in.status == 303, signed_in.text
            page = await self.get(signed_in.location)
        return page

    async def decide(self, page, decision="allow", **changes):
        assert page.has_form("/consent"), page.text
        return await self.submit(page, "/consent", decision=decision, **changes)

    async def approve(self, url, **changes):
        """Open an authorization URL, allow the request, and return the code."""
        answer = await self.decide(await self.open(url), **changes)
        assert answer.status == 303, answer.text
        return answer.returned["code"]
