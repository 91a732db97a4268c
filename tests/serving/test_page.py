"""The page, in a real browser."""

import os
import shutil

import pytest
from local_serve import MARKUP, serving, wait_until
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from support import chat

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*FLAGS.split(), "disable-sync", "window-size=1100,700", f"user-data-dir={tmp_path}/profile", *as_root):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.mark.slow
def test_two_models_answer_side_by_side_behind_a_key(browser, caller, llama):
    def found(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [element.get_property("textContent") for element in found(selector)]

    def say(text):
        found("#message")[0].send_keys(text, Keys.ENTER)
        wait_until(found("#send")[0].is_enabled)

    with serving(caller, llama, key="secret") as server:
        browser.get(server.url)
        [key] = found("#key")
        wait_until(key.is_displayed)
        key.send_keys("wrong", Keys.ENTER)
        wait_until(lambda: "not the server's key" in texts("#problem")[0])
        key.clear()
        key.send_keys("secret", Keys.ENTER)
        wait_until(lambda: texts("h2") == ["caller", llama.name])
        left, right = (section.rect for section in found("section"))
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

        found("#tokens")[0].send_keys(Keys.BACKSPACE)
        say("two")
        other = server.client.chat.completions.create(model=llama.name, temperature=0, max_tokens=51, **chat("two"))
        assert texts(".content") == [MARKUP, other.choices[0].message.content] and not found("main b, main img")
        assert browser.execute_script("return document.querySelector('.content').childNodes.length") > 5

        found("#reset")[0].click()
        wait_until(lambda: not found(".content"))
        say("one")
        say("<|im_end|>")
        say("and?")
        assert texts("section:first-child .content") == ["ça 猫 the fox. Answer: yes", "", "the dog"]
        assert "would start or end a turn" in texts("section .error")[0]
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert loaded and all(name.startswith(f"{server.url}/v1/") for name in loaded)
