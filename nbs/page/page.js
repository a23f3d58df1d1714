// Keys, and showing which finding is the current one. Links work without this; the map needs it.
(() => {
  if (window.dscdListening) return; // a notebook runs this once for each report
  window.dscdListening = true;

  const isPage = (root) => root.matches(".dscd-page");
  const targetOf = (link) => document.getElementById(link.dataset.to ?? link.hash.slice(1));
  const spotsOf = (root, number) => [...root.querySelectorAll(`[data-finding="${number}"] .spot`)];
  const current = (root) => Number(root.querySelector(".current")?.dataset.finding ?? 0);

  function select(root, element) {
    const number = element.closest("[data-finding]")?.dataset.finding;
    if (!number) return;
    for (const old of root.querySelectorAll(".current")) old.classList.remove("current");
    for (const part of root.querySelectorAll(`[data-finding="${number}"]`)) part.classList.add("current");
    const card = element.closest(".sheet").querySelector(".card.current");
    if (card.contains(element)) return;
    // Scroll the list alone: scrollIntoView would move the document too.
    const list = card.parentElement;
    const [inner, outer] = [card.getBoundingClientRect(), list.getBoundingClientRect()];
    if (inner.top < outer.top || inner.bottom > Math.min(outer.bottom, innerHeight)) {
      list.scrollTop += inner.top - outer.top - 4;
    }
  }

  function go(root, element) {
    if (!element) return;
    if (isPage(root)) location.hash = element.id; // opens its document, and lets Back return
    else (element.closest(".hit") ?? element).scrollIntoView({ block: "nearest" });
    element.focus({ preventScroll: true });
    select(root, element);
  }

  // Findings go by their numbers. In a document that was just opened, its best comes first.
  function step(root, by) {
    const open = document.activeElement.closest(".sheet");
    const best = open?.querySelector(".card");
    if (best && by > 0 && !open.querySelector(".current")) return spotsOf(open, best.dataset.finding)[0];
    const total = new Set([...root.querySelectorAll(".card")].map((card) => card.value)).size;
    const from = current(root) || (by > 0 ? 0 : 1);
    const number = ((from - 1 + by + total) % total) + 1;
    return root.querySelector(`.spot[id$="finding-${number}-1"]`);
  }

  function other(root) {
    const spots = spotsOf(root, current(root));
    return spots[(spots.indexOf(document.activeElement) + 1) % spots.length];
  }

  const keys = {
    n: (root) => step(root, 1),
    p: (root) => step(root, -1),
    o: other,
    i: (root) => root.querySelector(".index"),
  };

  addEventListener("keydown", (event) => {
    const root = event.target.closest?.(".dscd") ?? document.querySelector(".dscd-page");
    if (!root || event.ctrlKey || event.metaKey || event.altKey) return;
    const element = keys[event.key.toLowerCase()]?.(root);
    if (!element) return;
    event.preventDefault();
    event.stopPropagation();
    go(root, element);
  }, true);

  addEventListener("click", (event) => {
    const root = event.target.closest?.(".dscd");
    if (!root || event.ctrlKey || event.metaKey || event.shiftKey) return;
    let link = event.target.closest("a, [data-to]");
    if (!link && getSelection().isCollapsed) link = event.target.closest(".card")?.querySelector("a");
    const spot = getSelection().isCollapsed && event.target.closest(".hit")?.querySelector(".spot");
    if (link) {
      event.preventDefault();
      event.stopPropagation(); // a notebook would follow the link too
      go(root, targetOf(link));
    } else if (spot) {
      spot.focus({ preventScroll: true });
    }
  }, true);

  addEventListener("focusin", (event) => {
    const root = event.target.closest?.(".dscd");
    if (root) select(root, event.target);
  });
})();
