-- The home page is also the README, which lies one folder above the notebooks.
if quarto.doc.is_format("html") then
  return {}
end

function Link(link)
  if link.target:match("^reference/") or link.target:match("^records/") then
    return link.content -- these pages exist only on the site
  end
  if link.target:match("^[%w_/]+%.[ih]") then
    link.target = "nbs/" .. link.target
  end
  return link
end

-- The README has no folded code.
function CodeBlock(block)
  if block.attributes["code-fold"] then
    return {}
  end
end

function Image(image)
  local source = image.src:gsub("^reports/", "nbs/reports/")
  return pandoc.Image(image.attributes["fig-alt"] or image.caption, source)
end
