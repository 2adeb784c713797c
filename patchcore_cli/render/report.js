const PAGE_SIZE = 100;
const TYPING_TIMEOUT_MS = 1000;  // Characters typed less than this apart can belong to one word.
const SHORTCUT_BUTTON_IDS = {g: "good", d: "defective", u: "undo", v: "switch"};
const ARROW_BUTTON_IDS = {ArrowLeft: "previous", ArrowRight: "next"};
const getElement = id => document.getElementById(id);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const cards = JSON.parse(getElement("cards").textContent);
const dialog = getElement("review");
const nameInput = getElement("name");
const modelDefectTypes = [...getElement("names").options].map(option => option.value);
let visibleCount = PAGE_SIZE;
let filteredCards = [];
let currentIndex = 0;
let currentView = "photo";

// Marks. Each image has an undo history of {verdict, defectType}, whose last entry is its mark.

const histories = new Map();
let hasUnsavedMarks = false;  // True while a mark is in neither localStorage nor a saved CSV.

// All file: URLs can share one localStorage, so the key identifies the report as well as the image.
const getStorageKey = card =>
  JSON.stringify(["patchcore", location.pathname, dialog.dataset.model, card.file, card.checksum]);

function getHistory(card) {
  const key = getStorageKey(card);
  if (!histories.has(key)) {
    try {
      histories.set(key, JSON.parse(localStorage.getItem(key)) ?? []);
    } catch {
      histories.set(key, []);
    }
  }
  return histories.get(key);
}

function setHistory(card, history) {
  const key = getStorageKey(card);
  histories.set(key, history);
  try {
    if (history.length) localStorage.setItem(key, JSON.stringify(history));
    else localStorage.removeItem(key);
  } catch {
    hasUnsavedMarks = true;
  }
}

const getMark = card => getHistory(card).at(-1);
const getMarkedCards = () => cards.filter(getMark);

function appendMark(history, verdict, defectType) {
  const isUnchanged = history.at(-1)?.verdict === verdict && history.at(-1).defectType === defectType;
  return isUnchanged ? history : [...history, {verdict, defectType}];
}

function formatCsv() {
  // Text that a spreadsheet would take for a formula gets an apostrophe in front.
  const formatCell = text => `"${text.replace(/^(?='*\s*[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = getMarkedCards().map(card => [card.file, getMark(card).verdict, getMark(card).defectType, card.checksum]);
  return "\ufeffpath,verdict,defect_type,checksum\r\n" + rows.map(row => row.map(formatCell).join(",") + "\r\n").join("");
}

// Rendering.

// A reviewer's mark overrides the label that the image's directory gives.
const getLabel = card => getMark(card)?.verdict ?? card.truth;
const getMisclassification = card => ({"ok defective": "missed", "anomaly good": "false alarm"})[`${card.verdict} ${getLabel(card)}`];

function createImage(card, view) {
  const data = card.views[view] ?? card.views.photo;
  return data ? [createElement("img", {src: `data:image/jpeg;base64,${data}`, alt: card.path})] : [];
}

function createCaption(card) {
  const mark = getMark(card);
  const misclassification = getMisclassification(card);
  const markText = mark ? `Marked ${mark.verdict}${mark.defectType && `: ${mark.defectType}`}` : "";
  return [
    createElement("b", {className: card.verdict, textContent: card.verdict}),
    ` ${card.score?.toPrecision(4) ?? ""} ${card.note} `,
    ...misclassification ? [createElement("mark", {textContent: misclassification})] : [],
    createElement("div", {className: mark?.verdict ?? "", textContent: markText}),
    createElement("small", {textContent: card.path}),
  ];
}

function createFigure(card, index) {
  const figure = createElement("figure", {tabIndex: 0, onclick: () => showImage(index)});
  const caption = createElement("figcaption");
  figure.onkeydown = event => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    showImage(index);
  };
  caption.append(...createCaption(card));
  figure.append(...createImage(card, getElement("view").value), caption);
  return figure;
}

function renderGallery() {
  const getRank = card => card.cluster === null ? 1e9 : card.cluster < 0 ? 1e8 : card.cluster;
  const getTitle = card => card.cluster === null ? "Not flagged" : card.cluster < 0 ? "No cluster" : `Cluster ${card.cluster}`;
  const isGrouped = getElement("grouped").checked;
  const filter = getElement("verdict").value;
  filteredCards = cards.filter(card => ["all", card.verdict, getMisclassification(card), getMark(card) && "marked"].includes(filter));
  if (isGrouped) filteredCards.sort((a, b) => getRank(a) - getRank(b));
  getElement("gallery").replaceChildren(...filteredCards.slice(0, visibleCount).flatMap((card, index) => {
    const startsGroup = isGrouped && card.cluster !== filteredCards[index - 1]?.cluster;
    return [...startsGroup ? [createElement("h2", {textContent: getTitle(card)})] : [], createFigure(card, index)];
  }));
  getElement("more").hidden = visibleCount >= filteredCards.length;
  getElement("more").textContent = `Show more (${filteredCards.length - visibleCount} left)`;
}

function renderHistogram() {
  const histogram = getElement("histogram");
  const scoredCards = cards.filter(card => card.bar !== null);
  const hasLabels = scoredCards.some(getLabel);
  const getSeries = card => hasLabels ? getLabel(card) ?? "unlabelled" : card.verdict;
  const seriesNames = [...new Set(scoredCards.map(getSeries))].sort();
  const bins = Array.from({length: histogram.dataset.bars}, (_, index) => scoredCards.filter(card => card.bar === index));
  const maxCount = Math.max(...bins.map(bin => bin.length));
  histogram.replaceChildren(histogram.querySelector("span"), ...bins.map(bin => {
    const counts = seriesNames.map(name => [name, bin.filter(card => getSeries(card) === name).length]).filter(([, count]) => count);
    const column = createElement("div", {title: counts.map(([name, count]) => `${count} ${name}`).join(", ")});
    column.append(...counts.map(([className, count]) => createElement("i", {className, style: `height: max(2px, ${100 * count / maxCount}%)`})));
    return column;
  }));
  getElement("key").replaceChildren(...seriesNames.map(name => createElement("b", {className: name, textContent: `■ ${name}`})));
}

function renderSummary() {
  const marks = getMarkedCards().map(getMark);
  const goodCount = marks.filter(mark => mark.verdict === "good").length;
  getElement("hint").textContent = marks.length
    ? `Marked ${goodCount} good and ${marks.length - goodCount} defective.` : "Click a picture to review it.";
  getElement("save").disabled = getElement("instructions").hidden = !marks.length;
  if (document.activeElement === nameInput) return;  // An unfinished name is no suggestion.
  const defectTypes = new Set([...modelDefectTypes, ...marks.map(mark => mark.defectType).filter(Boolean)]);
  getElement("names").replaceChildren(...[...defectTypes].map(value => createElement("option", {value})));
}

function renderPage() {
  renderGallery();
  renderHistogram();
  renderSummary();
}

function renderImage() {
  const card = getCurrentCard();
  getElement("large").replaceChildren(...createImage(card, currentView));
  if (currentView === "photo" && card.boxes.length) {
    const boxes = card.boxes.map(([x0, y0, x1, y1]) => `<rect x="${x0}" y="${y0}" width="${x1 - x0}" height="${y1 - y0}"/>`);
    getElement("large").insertAdjacentHTML("beforeend", `<svg viewBox="0 0 ${card.size.join(" ")}">${boxes.join("")}</svg>`);
  }
}

function renderMark() {
  const card = getCurrentCard();
  const mark = getMark(card);
  getElement("caption").replaceChildren(`${currentIndex + 1} of ${filteredCards.length}: `, ...createCaption(card));
  dialog.dataset.verdict = mark?.verdict ?? "";
  getElement("undo").disabled = !mark;
  getElement("storage-warning").hidden = !hasUnsavedMarks;
  if (document.activeElement !== nameInput) nameInput.value = mark?.defectType ?? "";
  renderSummary();
}

// Review. Marking never changes currentIndex, so a key or click can only mark the displayed image.

let historyBeforeEdit = [];  // The history when nameInput got focus; one edit is one undo step.
let typedPrefix = null;  // Shortcut keys that may be the start of a name, and the state before them.
let wasDialogOpenAtFirstClick = false;

const getCurrentCard = () => filteredCards[currentIndex];

function showImage(index) {
  currentIndex = Math.max(0, Math.min(index, filteredCards.length - 1));
  typedPrefix = null;
  const card = getCurrentCard();
  Object.assign(getElement("original"), {href: card.link, hidden: !card.link});
  for (const id of ["good", "defective", "name"]) getElement(id).disabled = card.verdict === "error";
  if (!dialog.open) dialog.showModal();
  dialog.focus();
  renderImage();
  renderMark();
}

function commitHistory(history) {
  setHistory(getCurrentCard(), history);
  dialog.focus();  // A button that kept the focus would be activated by a later Space or Enter.
  renderMark();
}

function markCurrentImage(verdict, defectType) {
  commitHistory(appendMark(getHistory(getCurrentCard()), verdict, defectType));
}

function storeName() {
  const defectType = nameInput.value.replace(/\p{Cc}/gu, " ").trim();
  setHistory(getCurrentCard(), appendMark(historyBeforeEdit, "defective", defectType));
  renderMark();
}

function confirmName() {
  storeName();
  dialog.focus();
  renderMark();
}

// Revert the shortcuts in typedPrefix, such as the G of "gouge", and move them into nameInput.
function convertPrefixToName() {
  currentView = typedPrefix.view;
  renderImage();
  commitHistory(typedPrefix.history);
  nameInput.value = typedPrefix.text;
  nameInput.focus();
  typedPrefix = null;
}

function handleCharacter(event) {
  typedPrefix ??= {text: "", history: getHistory(getCurrentCard()), view: currentView};
  const key = event.key.toLowerCase();
  // With nothing to undo, U can only be a letter of a name such as "uneven" or "vug".
  const isName = !typedPrefix.history.length && /^v?u[gn]$/i.test(typedPrefix.text + key);
  if (isName || !(key === "n" || key in SHORTCUT_BUTTON_IDS)) {
    convertPrefixToName();  // The event's default action then inserts the character.
    return;
  }
  event.preventDefault();
  if (key === "n") {
    typedPrefix = null;
    nameInput.focus();
    nameInput.select();
  } else {
    typedPrefix.text += event.key;
    typedPrefix.time = Date.now();
    getElement(SHORTCUT_BUTTON_IDS[key]).click();
  }
}

function handleNameKey(event) {
  const {selectionStart, selectionEnd, value} = nameInput;
  const caretLimit = {ArrowLeft: 0, ArrowRight: value.length}[event.key];
  if (event.key === "Enter") {
    event.preventDefault();
    confirmName();
  } else if (selectionStart === caretLimit && selectionEnd === caretLimit && !event.repeat && !event.shiftKey) {
    event.preventDefault();
    getElement(ARROW_BUTTON_IDS[event.key]).click();
  }
}

function handleReviewKey(event) {
  const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (!dialog.open || event.isComposing || hasModifier) return;
  if (Date.now() - typedPrefix?.time > TYPING_TIMEOUT_MS) typedPrefix = null;
  const isCharacter = /^(\S|Dead|Process)$/u.test(event.key);
  if (event.repeat && (isCharacter || event.key === "Enter")) {
    event.preventDefault();
  } else if (event.target === nameInput) {
    handleNameKey(event);
  } else if (event.key in ARROW_BUTTON_IDS) {
    event.preventDefault();
    getElement(ARROW_BUTTON_IDS[event.key]).click();
  } else if (isCharacter && !nameInput.disabled) {
    handleCharacter(event);
  } else if (event.key === "Enter" && event.target === dialog && typedPrefix?.text.length > 1) {
    convertPrefixToName();  // A name such as "dug", whose letters are all shortcuts.
    confirmName();
  }
}

// The first click of a double click can open or close the dialog, which puts another control under the pointer.
function filterRepeatedClick(event) {
  if (event.detail === 0) return;  // Activation by a key.
  typedPrefix = null;
  if (event.detail === 1) {
    wasDialogOpenAtFirstClick = dialog.open;
  } else if (dialog.open !== wasDialogOpenAtFirstClick || event.target.closest("#undo")) {
    event.preventDefault();
    event.stopPropagation();
    if (dialog.open) dialog.focus();
  }
}

getElement("good").onclick = () => markCurrentImage("good", "");
getElement("defective").onclick = () => markCurrentImage("defective", getMark(getCurrentCard())?.defectType ?? "");
getElement("undo").onclick = () => commitHistory(getHistory(getCurrentCard()).slice(0, -1));
getElement("previous").onclick = () => showImage(currentIndex - 1);
getElement("next").onclick = () => showImage(currentIndex + 1);
getElement("switch").onclick = () => {
  const views = ["photo", "heatmap", "explanation"].filter(view => view in getCurrentCard().views);
  currentView = views[(views.indexOf(currentView) + 1) % views.length] ?? currentView;
  dialog.focus();
  renderImage();
};
getElement("close").onclick = () => dialog.close();
nameInput.onfocus = () => { historyBeforeEdit = getHistory(getCurrentCard()); };
nameInput.oninput = () => { if (document.activeElement === nameInput) storeName(); };
dialog.onclose = () => {
  if (dialog.open) return;  // The close event is asynchronous, and filteredCards must not change during a review.
  renderPage();
  getElement("gallery").querySelectorAll("figure")[currentIndex]?.focus();
};
getElement("save").onclick = () => {
  createElement("a", {download: "labels.csv", href: URL.createObjectURL(new Blob([formatCsv()], {type: "text/csv"}))}).click();
  hasUnsavedMarks = false;
};
getElement("verdict").onchange = () => {
  visibleCount = PAGE_SIZE;
  renderGallery();
};
getElement("view").onchange = getElement("grouped").onchange = renderGallery;
getElement("more").onclick = () => {
  visibleCount += PAGE_SIZE;
  renderGallery();
};
addEventListener("keydown", handleReviewKey);
addEventListener("click", filterRepeatedClick, {capture: true});
addEventListener("beforeunload", event => { if (hasUnsavedMarks) event.preventDefault(); });
addEventListener("storage", event => {  // The same report in another tab.
  if (!histories.delete(event.key)) return;
  typedPrefix = null;
  if (dialog.open) renderMark();
  else renderPage();
});
renderPage();
