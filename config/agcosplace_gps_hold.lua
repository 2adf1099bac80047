-- Keeps a GPS that agcosplace_ros has found wrong out of use, even while vision has no fix.
-- Copy it to APM/scripts on the autopilot's SD card, set SCR_ENABLE to 1, and reboot.
--
-- param:set changes a value in RAM only, so a reboot or a power cut restores it. The hold ends
-- when the node ends it, and when the node has been silent for NODE_TIMEOUT_MS.

local VISION = 1 -- the second receiver
local HOLD_SATELLITE_COUNT = 99 -- what the node reports while GPS must not be used
local NODE_TIMEOUT_MS = 1500
local PERIOD_MS = 100
local REPORT_PERIOD_COUNT = 10

local saved = nil
local period_count = 0

local function is_hold_requested()
  return gps:num_sensors() > VISION
    and gps:num_sats(VISION) == HOLD_SATELLITE_COUNT
    and millis() - gps:last_message_time_ms(VISION) < NODE_TIMEOUT_MS
end

local function update()
  local is_requested = is_hold_requested()
  if is_requested and not saved then
    saved = { auto_switch = param:get("GPS_AUTO_SWITCH"), primary = param:get("GPS_PRIMARY") }
    param:set("GPS_PRIMARY", VISION)
    param:set("GPS_AUTO_SWITCH", 0)
  elseif saved and not is_requested then
    param:set("GPS_AUTO_SWITCH", saved.auto_switch)
    param:set("GPS_PRIMARY", saved.primary)
    saved = nil
  end
  period_count = (period_count + 1) % REPORT_PERIOD_COUNT
  if period_count == 0 then
    gcs:send_named_float("VPR_HOLD", saved and 1 or 0)
  end
  return update, PERIOD_MS
end

return update()
